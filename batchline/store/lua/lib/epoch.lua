-- Reads the epoch, which changes whenever the registry does.

-- Returns the epoch. If Redis has none, it starts one from the clock.
local function current_epoch()
  local epoch = call('GET', P .. 'epoch')
  if not epoch then
    epoch = clock[1] .. clock[2]
    call('SET', P .. 'epoch', epoch)
  end
  return epoch
end
