"""All of the backend's SQL, and the formats of its rows."""
