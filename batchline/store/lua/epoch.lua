-- Sets the epoch if given one, or if there is none, and returns it.

--#include lib/epoch.lua

if args.epoch then call('SET', P .. 'epoch', args.epoch) end
return current_epoch()
