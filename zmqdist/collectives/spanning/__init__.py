"""Groups that span hosts: shared memory within each host, and torch's gloo between them."""
