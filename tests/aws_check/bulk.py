"""The check of whether a bulk import from S3 writes stream records, in each of its tiers."""

import json
import time

from tests.aws_check.table import NotSettled, mark_of, wait_for

TIERS = "STANDARD", "ACCELERATED"
# An import is a background job, which may queue for much longer than other requests take.
_PATIENCE = 3600


def bulk_import(table, bucket, idle):
    if bucket is None:
        raise NotSettled("it needs --bucket")
    if not hasattr(table.db, "start_bulk_put_items"):
        raise NotSettled("this botocore has no StartBulkPutItems")
    for step, tier in enumerate(TIERS):
        _import_one_item(table, bucket, step, tier)
        time.sleep(idle)
        # One item's writes stay in order, so any record of the import comes before this one.
        table.put("bulk", step, mark := f"after-{tier}")
        if tier in map(mark_of, table.find(table.stream_arn(), mark)[1]):
            yield f"{tier}: Yes, its item is in the stream."
        else:
            yield f"{tier}: NO, so a copy needs --resync after such an import."


def _import_one_item(table, bucket, step, tier):
    key = {"id": {"S": "bulk"}, "step": {"N": str(step)}}
    source = f"{table.name}/{tier}.json"
    body = json.dumps({"Item": key | {"mark": {"S": tier}}}) + "\n"
    try:
        table.s3.put_object(Bucket=bucket, Key=source, Body=body.encode())
        arn = table.db.start_bulk_put_items(
            TableName=table.name,
            PerformanceTier=tier,
            InputS3Configuration={
                "S3Bucket": bucket,
                "S3KeyPrefix": source,
                "InputFormat": "DYNAMODB_JSON",
            },
            OutputS3Configuration={
                "S3Bucket": bucket,
                "S3KeyPrefix": f"{table.name}/output/",
                "OutputType": ["ERROR"],
            },
        )["BulkOperationDescription"]["BulkOperationArn"]

        def ending():
            reply = table.db.describe_bulk_operation(BulkOperationArn=arn)
            status = reply["BulkOperationDescription"]["BulkOperationStatus"]
            return status != "IN_PROGRESS" and status

        status = wait_for(ending, "the import to end", _PATIENCE)
    finally:
        listing = table.s3.list_objects_v2(Bucket=bucket, Prefix=f"{table.name}/")
        for stored in listing.get("Contents", ()):
            table.s3.delete_object(Bucket=bucket, Key=stored["Key"])
    if "Item" not in table.db.get_item(TableName=table.name, Key=key, ConsistentRead=True):
        raise NotSettled(f"the import in the tier {tier} stored nothing, and ended as {status}")
