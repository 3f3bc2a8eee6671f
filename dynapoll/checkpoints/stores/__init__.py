"""The stores for a file, the user's own object and DynamoDB. Django and the mirror have others."""
