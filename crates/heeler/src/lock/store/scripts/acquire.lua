-- Terms: owner, lease. Usual outcome: taken.
return serve_each(2, take)
