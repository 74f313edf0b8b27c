"""One module per optimizer family: its rules, then the constructors that chain them with other transforms."""
