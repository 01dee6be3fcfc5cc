"""What a plan is made of: views of buffers, loop expressions, steps, and the schedule that collects them."""
