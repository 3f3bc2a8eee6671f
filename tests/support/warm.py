"""Importing this does the work that every command would repeat. See ``forked.py``."""

import functools
import gc
import importlib
import pkgutil

import boto3
import botocore.session

for package in "cli", "mirror", "streams", "workflows":
    path = importlib.import_module(f"dynapoll.{package}").__path__
    for module in pkgutil.iter_modules(path):
        importlib.import_module(f"dynapoll.{package}.{module.name}")

# The loader holds only botocore's JSON files: no settings or credentials.
botocore.session.create_loader = functools.cache(botocore.session.create_loader)
_session = boto3.Session("fake", "fake", region_name="us-east-1")
_session.resource("dynamodb", endpoint_url="http://127.0.0.1:1")
_session.client("dynamodbstreams", endpoint_url="http://127.0.0.1:1")
gc.freeze()
