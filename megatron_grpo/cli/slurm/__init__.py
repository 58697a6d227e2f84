"""What `submit` checks and writes before a job enters the queue."""
