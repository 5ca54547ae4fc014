"""Replays a schedule on a pool's real memory. It decides nothing."""
