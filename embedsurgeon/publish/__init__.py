"""What other people see of a result: the model card, the report and the Hub."""
