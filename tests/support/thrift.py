"""Spares a process of the test suite some work that no test is about."""

import functools
import gc

import botocore.hooks
import botocore.session


def apply():
    # Most tests make new boto3 sessions, and each would parse botocore's JSON files again, which
    # takes more CPU than a typical test. The loader holds only those: no settings or credentials.
    botocore.session.create_loader = functools.cache(botocore.session.create_loader)
    # Each session and client would also work out the same new names for botocore's old events.
    aliaser = botocore.hooks.EventAliaser
    aliaser._alias_event_name = staticmethod(functools.cache(aliaser(None)._alias_event_name))
    gc.set_threshold(50_000)
