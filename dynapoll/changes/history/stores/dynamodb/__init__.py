"""Keeps a change log in a DynamoDB table, which any number of servers may share.

Each change is one item, with a sequence number that counts from 1 with no gaps. A writer reads the
last item and then its task's last item, and puts the next number only if that is still free. So no
transaction is needed, and a reader who sees an item also sees all those before it.

A trim must keep each task's last item, which is the task's state. It flags those items as ``kept``,
then moves the *trim mark* (an item that holds the trim point), and only then deletes the others.
Deleting frees their numbers, so a writer that stalled through the whole trim can put a stray item
at one of them. That is why only kept items are *valid* up to the mark, and why a writer checks the
mark after its put.

A table that is full takes only writes that shrink it, and the flags and the mark take room. So in a
full table, a trim first *empties* some of the changes that it is about to drop, by removing their
contents. An emptied item is never its task's last, so the board doesn't need it. A watcher that
reaches one is told that the change has been trimmed.
"""
