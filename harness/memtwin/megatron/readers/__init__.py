"""One reader for each form in which users have a job."""
