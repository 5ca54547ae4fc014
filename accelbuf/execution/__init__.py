"""Replays a schedule on a pool's real memory. The scheduler has already made every decision."""
