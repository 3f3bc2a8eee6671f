"""The change log: recording changes, trimming old ones, and the stores that keep them.

An *entry* is a stored change. Its time is unique, and rises in the order of commits. The log's
*head* is the time of its last entry. A *trim* drops older changes, and the *trim point* is the time
of the newest one dropped. Both times are 0 until there is such a change.
"""
