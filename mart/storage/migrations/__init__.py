"""Everything that mart knows about the files of earlier releases.

A stored file is migrated as it is read, and is not rewritten for that. Each module
here takes the plain data of one kind of file and returns it in today's format, so
the rest of the code knows that format alone.
"""
