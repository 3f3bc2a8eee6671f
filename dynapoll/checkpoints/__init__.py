"""Keeping a source's position: in a file, in DynamoDB, in Django or in the user's own store."""
