-- Adds a piece to a large reply. With the last piece, it tells the web process where to read it.

--#include lib/replies.lua
--#include lib/volatile.lua

volatile('APPEND', args.blob, next_value())
volatile('PEXPIRE', args.blob, REPLY_MS)
if args.address then send_reply(args.address, next_value()) end
