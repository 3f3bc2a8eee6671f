"""A boto3 session whose requests are answered by a function, if their endpoint has one.

botocore still writes each request's body and parses each reply, with dynapoll's own hook. It
doesn't address, sign or send them, which would be most of the CPU of a test that polls for hours.
"""

import functools
from urllib.parse import urlsplit

import boto3
from botocore.awsrequest import HeadersDict

import dynapoll

# By endpoint URL, a function that takes an operation's name and a request's body. It returns the
# status, headers and body of the reply, or None to have the request sent after all.
answers = {}
ANY, NOWHERE = "any other", "http://127.0.0.1:1"


def answer_everything(answer):
    """Sets dynapoll to send all its requests to this function."""
    answers[ANY] = answer
    dynapoll.configure(session=session(), endpoint_url=NOWHERE)


@functools.cache
def session():
    session = boto3.Session("fake", "fake", region_name="us-east-1")
    session.events.register(
        "creating-client-class", lambda base_classes, **_: base_classes.insert(0, _Client)
    )
    return session


class _Client:
    def _make_api_call(self, operation, params):
        model = self.meta.service_model.operation_model(operation)
        answer = answers.get(self.meta.endpoint_url, answers.get(ANY))
        given = answer and answer(
            operation, self._serializer.serialize_to_request(params, model)["body"]
        )
        if not given:
            assert urlsplit(self.meta.endpoint_url).hostname in {"127.0.0.1", "localhost"}
            return super()._make_api_call(operation, params)
        status, headers, body = given
        reply, ours = {"status_code": status, "headers": HeadersDict(headers), "body": body}, {}
        self.meta.events.emit(
            "before-parse",
            operation_model=model,
            response_dict=reply,
            customized_response_dict=ours,
        )
        parsed = self._response_parser.parse(reply, model.output_shape) | ours
        if status != 200:
            raise self.exceptions.from_code(parsed["Error"]["Code"])(parsed, operation)
        return parsed
