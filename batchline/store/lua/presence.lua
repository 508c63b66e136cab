-- Renews a web process's presence. Returns 0 if it had gone.

return call('SET', P .. 'web:' .. args.address, 1, 'PX', args.lease, 'GET') and 1 or 0
