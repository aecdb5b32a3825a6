"""What runs inside rayvec's actors. Plain Python: nothing here imports Ray or rayvec."""
