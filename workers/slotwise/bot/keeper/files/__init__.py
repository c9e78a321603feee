"""An attempt's files, as a keeper handles them: directory, streams, collecting and custody."""
