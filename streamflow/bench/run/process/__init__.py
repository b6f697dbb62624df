"""A loader in a process of its own: how it is started, stopped and watched, and what goes on inside it."""
