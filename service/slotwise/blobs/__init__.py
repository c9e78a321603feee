"""The bytes of output and files, behind one interface: `BlobStore`."""
