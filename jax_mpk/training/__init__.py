"""Distils a block draft from text that a model writes itself.

| Module | Does |
|---|---|
| `train.py` | Spends the time: first on writing, then on training |
| `prompts.py`, `openings.py` | Take the user's prompts, and give the model the starts of others |
| `corpus.py` | Has the engine finish those and answer them |
| `teacher.py` | Runs the model over its texts, for its layers' outputs and its distributions |
| `student.py` | The draft's shape, its first weights, and its checkpoint |
| `distillation.py` | The loss, the optimiser's step, and acceptance |
| `folder.py` | Owns the output folder, and saves to it atomically |
"""

from .train import TrainingStatus, train_draft

__all__ = ["TrainingStatus", "train_draft"]
