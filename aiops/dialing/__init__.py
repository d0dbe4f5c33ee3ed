"""Opens a session with a server, and resumes it after its connection breaks."""
