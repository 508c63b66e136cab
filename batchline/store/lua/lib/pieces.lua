-- Passes a long list to a command in pieces, since Lua can pass only some thousands of values.

-- Calls `write(command, key, values...)`. A piece has an even length, so pairs stay together.
local function in_pieces(write, command, key, values)
  for at = 1, #values, 2000 do
    write(command, key, unpack(values, at, math.min(at + 1999, #values)))
  end
end
