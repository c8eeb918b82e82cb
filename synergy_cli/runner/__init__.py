"""Running a job: chunks, executors, the journal, checks and outputs."""
