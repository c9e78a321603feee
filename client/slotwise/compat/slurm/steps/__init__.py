"""Steps: the sets of tasks that `srun` starts inside a job, each as a further process."""
