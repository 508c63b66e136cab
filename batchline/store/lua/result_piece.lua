-- Adds a piece to a large reply. With the last piece, it tells the web process where to read it.

--#include lib/replies.lua

call('APPEND', args.blob, next_value())
call('PEXPIRE', args.blob, REPLY_MS)
if args.address then send_reply(args.address, next_value()) end
