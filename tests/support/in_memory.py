"""A boto3 session whose requests are answered by a function.

botocore still writes each request's body and parses each reply, with dynapoll's own hook. It
doesn't address, sign or send them, which would be most of the CPU of a test that polls for hours.
"""

import boto3
from botocore.awsrequest import HeadersDict


def session_answered_by(answer):
    """``answer(operation, body)`` returns the status, headers and body of a reply."""

    class Client:
        def _make_api_call(self, operation, params):
            model = self.meta.service_model.operation_model(operation)
            request = self._serializer.serialize_to_request(params, model)
            status, headers, body = answer(operation, request["body"])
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

    session = boto3.Session("fake", "fake", region_name="us-east-1")
    session.events.register(
        "creating-client-class", lambda base_classes, **_: base_classes.insert(0, Client)
    )
    return session
