"""Tasks: what a model's predictions and labels mean. Every entry point validates them with a `Task`.

To add a task, subclass `Task`, build it in `predictions/assembly.py`, and give it an entry in
`report/analysis/scored.py`, `report/rendering/by_task.py` and `report/rendering/pictures.py`.
"""
