"""All access to jaxprs: the flat program, what is known of each operation, and declarations."""
