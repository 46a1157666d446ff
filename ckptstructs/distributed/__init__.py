"""How the processes of a job agree."""
