"""The data loader. `Stream` plans its steps from document lengths (`planning`), then reads them (`reading`)."""
