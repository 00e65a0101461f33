"""Solvers and a duality gap certificate for the convex problem family that all algorithms reduce to."""
