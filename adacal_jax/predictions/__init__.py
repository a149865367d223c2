"""What scores and labels mean: the tasks, their validation, and reading them from files and arrays.

To add a task, subclass `tasks.Task`, build it in `assembly.py`, and give it an entry in `reporting`'s
`analysis/scored.py`, `rendering/by_task.py` and `rendering/pictures.py`.
"""
