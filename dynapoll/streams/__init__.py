"""A whole table, read through its DynamoDB stream."""
