"""Every constant that was fitted to hardware, in one record for each kind of target."""
