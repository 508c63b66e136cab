-- Stores or renews a process's announcement, drops those that have lapsed, and returns the rest.

local key = P .. 'processes'
call('ZADD', key, whole(now + args.lease), args.own)
call('ZREMRANGEBYSCORE', key, '-inf', whole(now))
call('PEXPIRE', key, args.lease)
return call('ZRANGE', key, 0, -1)
