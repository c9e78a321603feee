"""The backend's records, and their checks and conversions to and from the protocol."""
