-- Deletes the keys that hold large tensors.

-- `blobs` is a string of keys, separated by spaces.
local function delete_blobs(blobs)
  for key in string.gmatch(blobs, '%S+') do call('DEL', key) end
end
