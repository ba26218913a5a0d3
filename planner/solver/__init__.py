"""The solver: arrays in, one choice per node out, at the least cost within a memory limit."""

from planner.solver.deadline import Deadline
from planner.solver.memory import solve
from planner.solver.problem import Edge, Problem, Solution

__all__ = ["Deadline", "Edge", "Problem", "Solution", "solve"]
