"""Schedules as data: orders, transfers, the checker and the simulator."""
