"""Other trainers on the same workload, written as their own users would write them."""
