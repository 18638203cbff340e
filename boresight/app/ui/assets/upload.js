// Sends the files to the server's upload route, and passes its last response to the page.
const input = element.querySelector("input");
const title = element.querySelector("span");
const idleTitle = title.textContent;
const createError = (message) => ({ error: { message, fix: "Nothing was stored." } });

const uploadFile = (file, parameters, label) =>
  new Promise((resolve) => {
    const request = new XMLHttpRequest(); // unlike fetch, it reports its progress
    request.open("POST", `/v1/uploads?${new URLSearchParams({ name: file.name, ...parameters })}`);
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => {
      title.textContent = loaded < total ? `${label}, ${Math.floor((100 * loaded) / total)}%` : "Unpacking";
    };
    request.onloadend = () => resolve(request.response ?? createError("The upload did not get through."));
    request.send(file);
  });

const uploadFiles = async (files) => {
  const limitMb = Number(input.dataset.limitMb);
  if (files.some((file) => file.size > limitMb * 2 ** 20))
    return createError(`The file is over the limit of ${limitMb} MB.`);
  if (files.length === 1) return uploadFile(files[0], {}, "Uploading");
  const stem = files[0].name.replace(/\.[^.]*$/, "").replace(/\W+/g, "_").slice(0, 48);
  const dataset = `${stem || "data"}-${Math.random().toString(16).slice(2, 8)}`;
  let response;
  for (const [index, file] of files.entries()) {
    response = await uploadFile(file, { dataset }, `File ${index + 1} of ${files.length}`);
    if (response.error) break;
  }
  return response;
};

input.addEventListener("change", async () => {
  if (!input.files.length) return;
  input.disabled = true;
  const response = await uploadFiles([...input.files]);
  [title.textContent, input.disabled, input.value] = [idleTitle, false, ""];
  trigger("click", response);
});
