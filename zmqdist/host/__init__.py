"""This machine and this process: who is alive, where sockets live, what runs at exit."""
