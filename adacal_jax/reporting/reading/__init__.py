"""Reading predictions as people save them. What is ambiguous is refused, and no row is dropped."""
