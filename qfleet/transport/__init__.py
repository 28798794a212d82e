"""Decides who can reach Courier's and Reverb's servers, which would let anyone in."""
