"""A training loop that goes on when ranks are lost, and takes in those that join.

@rw.elastic.run
def train(state):
    while state.step < 1000:
        state.weights -= 0.1 * rw.all_reduce(gradient(state.weights), op="avg")
        state.step += 1
        state.commit()

rw.init_process_group()
train(rw.elastic.State(step=0, weights=initial()))
"""

from rankwise._elastic.sampler import Sampler
from rankwise._elastic.state import State, run

__all__ = ["Sampler", "State", "run"]
