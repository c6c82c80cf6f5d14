"""What `check`, `bench` and the tests share: cases, error bounds, and the operators' records."""
