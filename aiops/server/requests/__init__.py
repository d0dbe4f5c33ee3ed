"""What a server does for each request: checks it, and hands it to the job."""
