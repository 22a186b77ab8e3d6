"""Ready applications, written on the public API alone. Each is a target of the command line, as `support:parcel`."""
