-- The README links to files from the repository's root; on the site those links lead to the pages.
function Link(link)
  if not FORMAT:match("html") then return nil end
  if link.target:match("^[./]*tools/") then return link.content end -- the site has no such page
  link.target = link.target:gsub("^nbs/(.*/)%d+_(.*)%.ipynb$", "%1%2.html"):gsub("^nbs/(%a+)%.ipynb$", "%1.html"):gsub("^docs/(.*)%.md$", "%1.html"):gsub("^CONTRIBUTING%.md$", "contributing.html"):gsub("^CHANGELOG%.md$", "changelog.html")
  return link
end

function Image(image)
  if FORMAT:match("html") then image.src = image.src:gsub("^docs/", "") end
  return image
end
