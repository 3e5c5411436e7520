"""A training loop that goes on when ranks are lost, and takes in those that join.

The manual's page on the elastic loop has a whole program.
"""

from rankwise._elastic.sampler import Sampler
from rankwise._elastic.state import State, run

__all__ = ["Sampler", "State", "run"]
